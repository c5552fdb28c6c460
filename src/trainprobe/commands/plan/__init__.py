"""What fits in a time budget?"""
