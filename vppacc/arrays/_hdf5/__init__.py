"""HDF5 and netCDF-4: where the bytes of a dataset are, and what its metadata says."""
