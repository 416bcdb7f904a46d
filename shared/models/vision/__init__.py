"""Vision towers as data: what they turn a picture into, and what that costs."""
