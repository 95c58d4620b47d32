# run.py names the files that each platform takes. An ordinary run leaves them out.
collect_ignore_glob = ["*.py"]
