"""What a rank stands on: its place in the job, its device, its peers and its clock."""
