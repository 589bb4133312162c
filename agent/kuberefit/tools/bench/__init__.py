"""Times refits beside the usual ways and the floors."""
