"""Bytes from folders, web servers and object stores."""
