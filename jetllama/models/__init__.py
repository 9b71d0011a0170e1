"""One decoder, the families that configure it, and how it is split over devices."""
