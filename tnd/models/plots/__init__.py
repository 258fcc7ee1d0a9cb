"""Pictures of results. Importing this package loads matplotlib, so nothing does until a picture is wanted."""
