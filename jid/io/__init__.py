"""Files as people save them, read into `Samples`. Nothing in a file is ever run or unpickled."""
