"""What the user wrote, validated: experiments, sites, and the ranks and nodes that follow from them."""
