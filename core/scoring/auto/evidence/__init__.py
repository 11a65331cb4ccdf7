"""What `auto` knows besides the labels. Each kind is one file, and can be left out."""
