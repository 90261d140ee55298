# The published models that are known by name.
#   address: where the file of a whole model is. A local file of the same name is a copy of it.
#   hash: the algorithm of the checksum whose first digits end the file's name.
#   config: a shipped config. Without one, it is the config of this name in detectron2's zoo.
#   values: what differs from that config.
#   classes: a key of _CLASSES in published.py.

Misc/mask_rcnn_R_50_FPN_3x_gn:
  <<: &detectron2
    licence: CC BY-SA 3.0 (detectron2's model zoo)
    hash: md5
    classes: coco
  address: detectron2://Misc/mask_rcnn_R_50_FPN_3x_gn/138602888/model_final_dc5d9e.pkl
  config: coco/d2_mask_rcnn_R_50_FPN_gn_3x.yaml
Misc/cascade_mask_rcnn_R_50_FPN_1x:
  <<: *detectron2
  address: detectron2://Misc/cascade_mask_rcnn_R_50_FPN_1x/138602847/model_final_e9d89b.pkl
Misc/cascade_mask_rcnn_R_50_FPN_3x:
  <<: *detectron2
  address: detectron2://Misc/cascade_mask_rcnn_R_50_FPN_3x/144998488/model_final_480dd8.pkl
Misc/mask_rcnn_R_50_FPN_3x_syncbn:
  <<: *detectron2
  address: detectron2://Misc/mask_rcnn_R_50_FPN_3x_syncbn/169527823/model_final_3b3c51.pkl
Misc/scratch_mask_rcnn_R_50_FPN_3x_gn:
  <<: *detectron2
  address: detectron2://Misc/scratch_mask_rcnn_R_50_FPN_3x_gn/138602908/model_final_01ca85.pkl
Misc/scratch_mask_rcnn_R_50_FPN_9x_gn:
  <<: *detectron2
  address: detectron2://Misc/scratch_mask_rcnn_R_50_FPN_9x_gn/183808979/model_final_da7b4c.pkl
Misc/scratch_mask_rcnn_R_50_FPN_9x_syncbn:
  <<: *detectron2
  address: detectron2://Misc/scratch_mask_rcnn_R_50_FPN_9x_syncbn/184226666/model_final_5ce33e.pkl
COCO-Detection/faster_rcnn_R_50_C4_1x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_C4_1x/137257644/model_final_721ade.pkl
COCO-Detection/faster_rcnn_R_50_DC5_1x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_DC5_1x/137847829/model_final_51d356.pkl
COCO-Detection/faster_rcnn_R_50_FPN_1x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_FPN_1x/137257794/model_final_b275ba.pkl
COCO-Detection/faster_rcnn_R_50_C4_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_C4_3x/137849393/model_final_f97cb7.pkl
COCO-Detection/faster_rcnn_R_50_DC5_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_DC5_3x/137849425/model_final_68d202.pkl
COCO-Detection/faster_rcnn_R_50_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl
COCO-Detection/faster_rcnn_R_101_C4_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_101_C4_3x/138204752/model_final_298dad.pkl
COCO-Detection/faster_rcnn_R_101_DC5_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_101_DC5_3x/138204841/model_final_3e0943.pkl
COCO-Detection/faster_rcnn_R_101_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_R_101_FPN_3x/137851257/model_final_f6e8b1.pkl
COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x/139173657/model_final_68b088.pkl
COCO-Detection/retinanet_R_50_FPN_1x:
  <<: *detectron2
  address: detectron2://COCO-Detection/retinanet_R_50_FPN_1x/190397773/model_final_bfca0b.pkl
COCO-Detection/retinanet_R_50_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/retinanet_R_50_FPN_3x/190397829/model_final_5bd44e.pkl
COCO-Detection/retinanet_R_101_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Detection/retinanet_R_101_FPN_3x/190397697/model_final_971ab9.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x/137259246/model_final_9243eb.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_1x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_1x/137260150/model_final_4f86c3.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x/137260431/model_final_a54504.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_C4_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_C4_3x/137849525/model_final_4ce675.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_3x/137849551/model_final_84107b.pkl
COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
COCO-InstanceSegmentation/mask_rcnn_R_101_C4_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_101_C4_3x/138363239/model_final_a2914c.pkl
COCO-InstanceSegmentation/mask_rcnn_R_101_DC5_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_101_DC5_3x/138363294/model_final_0464b7.pkl
COCO-InstanceSegmentation/mask_rcnn_R_101_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_101_FPN_3x/138205316/model_final_a3ec72.pkl
COCO-InstanceSegmentation/mask_rcnn_X_101_32x8d_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-InstanceSegmentation/mask_rcnn_X_101_32x8d_FPN_3x/139653917/model_final_2d9806.pkl
new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ/42047764/model_final_bb69de.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
new_baselines/mask_rcnn_R_50_FPN_200ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_50_FPN_200ep_LSJ/42047638/model_final_89a8d3.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
new_baselines/mask_rcnn_R_50_FPN_400ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_50_FPN_400ep_LSJ/42019571/model_final_14d201.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
new_baselines/mask_rcnn_R_101_FPN_100ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_101_FPN_100ep_LSJ/42025812/model_final_4f7b58.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
  values: {MODEL.RESNETS.DEPTH: 101}
new_baselines/mask_rcnn_R_101_FPN_200ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_101_FPN_200ep_LSJ/42131867/model_final_0bb7ae.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
  values: {MODEL.RESNETS.DEPTH: 101}
new_baselines/mask_rcnn_R_101_FPN_400ep_LSJ:
  <<: *detectron2
  address: detectron2://new_baselines/mask_rcnn_R_101_FPN_400ep_LSJ/42073830/model_final_f96b26.pkl
  config: published/mask_rcnn_R_50_FPN_lsj.yaml
  values: {MODEL.RESNETS.DEPTH: 101}
COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x:
  <<: *detectron2
  address: detectron2://COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x/137261548/model_final_04e291.pkl
  classes: coco_person
  values: &keypoints
    MODEL.KEYPOINT_NAMES: [
      nose, left_eye, right_eye, left_ear, right_ear, left_shoulder, right_shoulder, left_elbow,
      right_elbow, left_wrist, right_wrist, left_hip, right_hip, left_knee, right_knee, left_ankle,
      right_ankle]
COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x/137849621/model_final_a6e10b.pkl
  classes: coco_person
  values: *keypoints
COCO-Keypoints/keypoint_rcnn_R_101_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Keypoints/keypoint_rcnn_R_101_FPN_3x/138363331/model_final_997cc7.pkl
  classes: coco_person
  values: *keypoints
COCO-Keypoints/keypoint_rcnn_X_101_32x8d_FPN_3x:
  <<: *detectron2
  address: detectron2://COCO-Keypoints/keypoint_rcnn_X_101_32x8d_FPN_3x/139686956/model_final_5ad38f.pkl
  classes: coco_person
  values: *keypoints
COCO-PanopticSegmentation/panoptic_fpn_R_50_1x:
  <<: *detectron2
  address: detectron2://COCO-PanopticSegmentation/panoptic_fpn_R_50_1x/139514544/model_final_dbfeb4.pkl
  classes: coco_panoptic
COCO-PanopticSegmentation/panoptic_fpn_R_50_3x:
  <<: *detectron2
  address: detectron2://COCO-PanopticSegmentation/panoptic_fpn_R_50_3x/139514569/model_final_c10459.pkl
  classes: coco_panoptic
COCO-PanopticSegmentation/panoptic_fpn_R_101_3x:
  <<: *detectron2
  address: detectron2://COCO-PanopticSegmentation/panoptic_fpn_R_101_3x/139514519/model_final_cafdb1.pkl
  classes: coco_panoptic

# torchvision states no licence for these weights.
maskrcnn_resnet50_fpn:
  address: https://download.pytorch.org/models/maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth
  hash: sha256
  config: published/torchvision_mask_rcnn.yaml
  classes: coco_by_id
maskrcnn_resnet50_fpn_v2:
  address: https://download.pytorch.org/models/maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth
  hash: sha256
  config: published/torchvision_mask_rcnn_v2.yaml
  classes: coco_by_id

I3D_8x8_R50:
  <<: &pytorchvideo
    licence: Apache-2.0 (pytorchvideo's repository)
    classes: kinetics
  address: https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics/I3D_8x8_R50.pyth
  config: published/i3d_8x8_R_50.yaml
SLOW_8x8_R50:
  <<: *pytorchvideo
  address: https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics/SLOW_8x8_R50.pyth
  config: published/slow_8x8_R_50.yaml

# These are backbones, and their files say all else.
hf://microsoft/resnet-50:
  licence: Apache-2.0
hf://facebook/detr-resnet-50:
  licence: Apache-2.0
