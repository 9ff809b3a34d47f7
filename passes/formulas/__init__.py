"""What each operator computes, in a file per family. Every module here is loaded when a formula is first looked up."""
