"""Results as text, notebook views, figures and reports. matplotlib loads only when a figure is wanted."""
