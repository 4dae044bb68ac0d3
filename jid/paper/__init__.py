"""The examples of Boullé et al. (arXiv 2607.15832), and `jid reproduce`."""
