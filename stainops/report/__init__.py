"""Results for people to read: report.html, audit.json, the before/after picture and `stainops compare`."""
