rate: 0.01
