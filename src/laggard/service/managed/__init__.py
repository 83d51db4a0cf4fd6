"""`simulate --managed`: an emulated cluster that is looked after, in one process or by a server."""
