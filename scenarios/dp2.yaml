extends: tp1.yaml
description: Two data-parallel engines of a dense model.
parallel: {dp: 2}
