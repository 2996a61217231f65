"""`whynan burn`: test the devices, and the links between them."""
