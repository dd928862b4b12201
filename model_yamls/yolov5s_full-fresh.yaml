nc: 80
depth_multiple: 0.33
width_multiple: 0.5
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

backbone:
  # [from, number, module, args]
  - [-1, 1, Conv, [64, 6, 2, 2]]  # 0
  - [-1, 1, Conv, [128, 3, 2]]  # 1
  - [-1, 3, nn.FullBottleneck, [64, True]]  # 2
  - [-1, 1, Conv, [256, 3, 2]]  # 3
  - [-1, 6, nn.FullBottleneck, [128, True]]  # 4
  - [-1, 1, Conv, [512, 3, 2]]  # 5
  - [-1, 9, nn.FullBottleneck, [256, True]]  # 6
  - [-1, 1, Conv, [1024, 3, 2]]  # 7
  - [-1, 3, nn.FullBottleneck, [512, True]]  # 8
  - [-1, 1, SPPF, [1024, 5]]  # 9

head:
  # [from, number, module, args]
  - [-1, 1, Conv, [512, 1, 1]]  # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 11
  - [[-1, 6], 1, Concat, [1]]  # 12
  - [-1, 1, Conv, [512, 1, 1]]  # 13
  - [-1, 3, nn.FullBottleneck, [256, False]]  # 14
  - [-1, 1, Conv, [256, 1, 1]]  # 15
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 16
  - [[-1, 4], 1, Concat, [1]]  # 17
  - [-1, 1, Conv, [256, 1, 1]]  # 18
  - [-1, 3, nn.FullBottleneck, [128, False]]  # 19
  - [-1, 1, Conv, [256, 3, 2]]  # 20
  - [[-1, 15], 1, Concat, [1]]  # 21
  - [-1, 3, nn.FullBottleneck, [256, False]]  # 22
  - [-1, 1, Conv, [512, 3, 2]]  # 23
  - [[-1, 10], 1, Concat, [1]]  # 24
  - [-1, 3, nn.FullBottleneck, [512, False]]  # 25
  - [[19, 22, 25], 1, Detect, [nc, anchors]]  # 26
