"""Two vLLMs side by side: is the newer one worse, or does the patch fix the base?"""
