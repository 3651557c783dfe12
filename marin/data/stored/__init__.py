"""The file formats that the data steps share."""
