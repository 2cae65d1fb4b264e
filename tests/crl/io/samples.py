"""One small body, written in both formats: two hips, and a left leg that bends."""

ASF = """:units
 angle deg
:root
 order TX TY TZ RX RY RZ
:bonedata
 begin
  name lhip
  direction 1 0 0
  length 1
  axis 0 0 0 XYZ
 end
 begin
  name rhip
  direction -1 0 0
  length 1
  axis 0 0 0 XYZ
 end
 begin
  name lleg
  direction 0 -1 0
  length 2
  axis 0 90 0 XYZ
  dof rx rz
  limits (-90 90)
         (-90 90)
 end
:hierarchy
 begin
  root lhip rhip
  lhip lleg
 end
"""

# Upright; then moved and turned, with the leg lifted about the bone's z, which is the body's x.
AMC = """# A comment
:DEGREES
1
root 0 9 0 0 0 0
lleg 0 0
2
root 3 9 4 0 130 0
lleg 0 -90
"""

BVH = """HIERARCHY
ROOT Hips
{
 OFFSET 5 5 5
 CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
 JOINT LeftHip
 {
  OFFSET 1 0 0
  CHANNELS 3 Zrotation Xrotation Yrotation
  End Site
  {
   OFFSET 0 -2 0
  }
 }
 JOINT RightHip {
  OFFSET -1 0 0
 }
}
MOTION
Frames: 2
Frame Time: 0.0333333
0 9 0 0 0 0 0 0 0
3 9 4 0 0 130 0 -90 0
"""

POSES = [[1, 0, 0, -1, 0, 0, 1, -2, 0], [1, 0, 0, -1, 0, 0, 1, 0, 2]]

TRACKS = "1,7,0,0,4,2,1,1,1\n2,7,1,0,4,2,1,1,1\n1,8,5,5,4,2,1,1,1\n4,7,3,0,4,2,1,1,1\n90,7,0,0,4,2,1,1,1\n"
