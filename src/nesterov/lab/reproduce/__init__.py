"""The experiment of the Nadam paper: a comparison whose task and contestants are fixed."""
