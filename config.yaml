# placerd's config. Every key is optional, and the values here are the defaults.
# Relative paths are relative to this file. PLACERD_<SECTION>_<KEY> in the environment overrides a
# key. After an edit: `sudo placerd check`, then `sudo systemctl reload placerd`.

node:
  id: null                    # unique in the cluster; null is the hostname
  state_dir: /var/lib/placerd # cached models, profiles, and what was learned
  runtime_dir: /run/placerd   # the local sockets, and the clock limits as found
  log_level: info             # debug, info, warning or error

hardware:
  root: /                     # where sys/ and proc/ are found
  temperature_sensors: null   # names from `placerd doctor`; null picks the CPU's
  min_frequency_mhz: null     # narrows the range of clocks; null is the hardware's
  max_frequency_mhz: null
  max_power_w: null           # a cap on this board's mean power, measured or else estimated
  vcgencmd: vcgencmd          # reads a Pi's real clock and throttling; null never runs it

control:
  period_s: 1.0               # between decisions
  policy: dqn                 # or planner, local, fixed, deal, random, file.py:Class
  objective: throughput       # or latency, energy
  temperature_limit_c: 75     # a Pi's firmware starts to throttle at 80

agent:
  learn: false                # keep training on this board; needs torch
  checkpoint: null            # weights from `placerd train`; null is the shipped ones

pipeline:
  model: null                 # an ONNX file. A node with a model is a head; peers get it from there
  engine: auto                # the fastest that agrees with onnxruntime; or onnxruntime, openvino
  compute_precision: exact    # float16 lets an engine use half precision, if it passes the check
  parallel_frames: auto       # frames computed at once on this board
  threads: auto               # for each of them; a number alone means one frame at a time
  target_fps: null            # the rate to plan for, not a limit; null is what clients offer
  max_fps: null               # a cap on the work done: clients wait, and cameras drop frames
  max_latency_ms: null
  transfer_precision: exact   # float16 and int8 send less, and change the outputs slightly
  keep_input_local: false     # true never sends the raw input to another node
  input_shapes: {}            # for symbolic sizes, such as {input: [1, 3, 224, 224]}
  providers: [CPUExecutionProvider] # ONNX Runtime's, best first
  model_cache_mb: 4096        # disk for models
  session_cache_mb: 512       # memory for stages that a later plan may want again
  max_run_s: auto             # one frame's run is ended after this; auto is far above the usual

models:                       # several, by name. What one leaves out comes from the other sections
#  people: {file: yolo11n.onnx, objective: latency, target_fps: 10}
#  birds: {file: birds.onnx, task: classify, labels: birds.txt, objective: energy}

source:                       # feeds the model with no code; results go to the MQTT topic `result`
  uri: null                   # a folder of pictures, a video file, /dev/video0 or rtsp://...
  model: null                 # a name from `models`; null is `default`, or the only one
  max_fps: null
  loop: false                 # start a folder or a video again at its end
  watch: false                # a folder: also read files that arrive later
  motion: false               # skip frames in which nothing moved
  motion_hold_s: 30           # the topic `motion` stays ON this long after the last movement
  count: []                   # the labels whose counts are published, such as [person, car]
  max_task_s: 30              # the task is ended if it takes longer than this for one frame
  camera_format: null         # V4L2, such as mjpeg
  camera_size: null           # V4L2, such as 1280x720
  first_frame_timeout_s: 30   # how long a camera may take to start
  task: null                  # classify, yolo or file.py:function; null is what the model says
  layout: auto                # yolo: yolov8, yolov5, yolox, end-to-end, rt-detr or deepstream
  scores: auto                # classify: logits, or probabilities (which need not sum to 1)
  resize: null                # stretch, crop or letterbox; null is what the model needs
  mean: null                  # three numbers for pixels scaled to 0..1; null as for resize
  std: null
  channel_order: rgb          # or bgr
  labels: null                # a file of class names; null is those in the model
  top_k: 5                    # classify: how many classes to report
  min_score: 0.25             # yolo: the weakest box to report
  max_overlap: 0.45           # yolo: of two boxes that overlap more, the weaker goes

sources:                      # several, by name. Each takes the keys of `source` above `task`
#  door: {uri: "rtsp://camera/stream", model: people, max_fps: 5, motion: true, count: [person]}
#  feeder: {uri: /srv/drop, model: birds, watch: true}

cluster:
  name: default
  key_file: null              # any 32+ bytes, the same on every node. No key: no work is shared
  previous_key_file: null     # also accepted, while the key is being rotated
  listen: "0.0.0.0:10848"     # for tensors; "[::]:10848" adds IPv6
  advertise: null             # where peers reach this node; null is the address facing the broker
  peers: null                 # the ids that this head may use; null is all
  lend: true                  # work for several heads, in the time that this node's models leave

mqtt:
  host: null                  # no host: this node works alone
  port: 1883
  username: null
  password_file: null
  tls: false
  ca_file: null               # null trusts the system's authorities
  commands: open              # signed takes only those made with the cluster key; off takes none
  home_assistant: false       # announce this node to Home Assistant

metrics:
  listen: "0.0.0.0:10847"     # /metrics, /healthz and /readyz; null turns them off

http:                         # for Ultralytics, Triton and DeepStack clients, and the live page at /
  listen: null                # such as "127.0.0.1:10849", or "0.0.0.0:10849" for other machines
  token_file: null            # needed off loopback; make one with `openssl rand -hex 16`
  open: false                 # true lets anyone run the models; the page still needs the token

frigate:                      # for Frigate's `zmq` detector
  listen: null                # such as "127.0.0.1:5555"
  model: null                 # null is `default`, or the only model
  open: false                 # it has no login, so off loopback this must be true
  timeout_ms: 200             # how long Frigate waits: its request_timeout_ms
