"""What each rank runs: the parts are composed, and one loop drives them."""
