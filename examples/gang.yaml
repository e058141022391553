# One job on two machines. Rank 0 listens, and every other rank reports to it:
#
#   headlet agent --ray auto &
#   headlet run examples/gang.yaml
name: roll-call
num_nodes: 2
resources:
  cpus: 1
envs:
  PORT: 29500
setup: echo "setting up $(hostname)"
run: |
  python3 - <<'EOF'
  import os, socket, time

  rank, addresses = int(os.environ["SKYPILOT_NODE_RANK"]), os.environ["SKYPILOT_NODE_IPS"].split()
  leader = (addresses[0], int(os.environ["PORT"]))
  if rank == 0:
      server = socket.create_server(leader)
      for _ in addresses[1:]:
          print("rank", server.accept()[0].recv(16).decode(), "has reported")
  else:
      while (link := socket.socket()).connect_ex(leader):
          time.sleep(0.1)
      link.sendall(b"%d" % rank)
  EOF
