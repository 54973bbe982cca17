"""HoloViews plots of a run, for `Run.plot` and the views. No Panel here."""
