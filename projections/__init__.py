"""The pure fold, the views it gives, and the SQL store that keeps them."""
