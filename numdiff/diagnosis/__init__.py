"""What a failure looks like: patterns, what failing cases share, histograms and maps. Nothing here prints."""
