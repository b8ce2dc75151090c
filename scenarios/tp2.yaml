extends: tp1.yaml
description: One engine whose layers are split over two ranks.
parallel: {tp: 2}
