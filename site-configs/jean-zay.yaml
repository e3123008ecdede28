# Jean Zay, at IDRIS, from its documentation.
# It has not been run there: try it with `hpcpar site test jean-zay`.
# What is marked "unconfirmed" was seen only in users' scripts, or is our own choice.
name: jean-zay
description: IDRIS Jean Zay
source: https://www.idris.fr

gpu_request: gres # unconfirmed
gpu_vendor: nvidia
directives: [--hint=nomultithread]
omit_directives: [--mem] # memory follows the cores
offline: true # unconfirmed

targets:
  gpu_p13:
    partition: gpu_p13
    constraint: v100-32g
    gpus_per_node: 4
    gpu_memory: 32G
    cpus_per_node: 40
    max_time: 100h # with the longest QOS. For long jobs, extend this site and set qos.
