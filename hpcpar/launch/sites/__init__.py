"""Drafting a site file, and trying one in a real job."""
