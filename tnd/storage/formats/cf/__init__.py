"""Fill values, valid ranges and packing, as the CF conventions describe them."""
