"""The dialect of upstream, the SRe2L authors' scripts: its flags, its label folders and its data set class."""
