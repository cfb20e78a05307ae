"""Active tests of the fabric and the devices."""
