#!/bin/sh
# Runs mpiexec on host a of a network of two. Must be started in new user, network, UTS and PID
# namespaces, which are host a. Host b has others. Takes a folder, and mpiexec's command.
set -eu
folder=$1 mpiexec=$2
shift 2

unshare --net --uts --pid --mount-proc --kill-child \
    sh -c "hostname b; touch '$folder/b'; exec sleep infinity" &
outside=$!
until [ -e "$folder/b" ]; do sleep 0.02; done
on_b="nsenter --net=/proc/$outside/ns/net --uts=/proc/$outside/ns/uts"
on_b="$on_b --pid=/proc/$outside/ns/pid_for_children --mount=/proc/$outside/ns/mnt"

hostname a
ip link add wire type veth peer name wire netns $outside
up() {
    echo "mount -t sysfs sysfs /sys; ip address add $1/24 dev wire"
    echo "ip link set wire up; ip link set lo up"
}
sh -ec "$(up 10.0.0.1)"
$on_b sh -ec "$(up 10.0.0.2)"
until { ip link; $on_b ip link; } | grep -c "state UP" | grep -q 2; do sleep 0.05; done

# In place of ssh, which is given an option and the host before the command.
printf '#!/bin/sh\nshift 2\nexec %s sh -c "$*"\n' "$on_b" > "$folder/ssh"
chmod +x "$folder/ssh"

# In a power cut no connection is closed: the host only falls silent.
(
    until [ -e "$folder/die" ]; do sleep 0.05; done
    $on_b ip link set wire down
) &

export UCX_TLS=tcp,self # it would find the memory that the hosts share
"$mpiexec" -launcher ssh -launcher-exec "$folder/ssh" -iface wire -hosts 10.0.0.1,10.0.0.2 "$@"
