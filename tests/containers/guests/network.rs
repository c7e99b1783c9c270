//! A guest's network, set up between `create` and `start` as Docker 28 does it.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::thread;

use nix::sched::{CloneFlags, setns};

use crate::support::*;

/// A network namespace at 10.0.0.1, with a container at 10.0.0.2.
struct Neighbour {
    holder: Running,
}

impl Neighbour {
    fn of(container: &Container) -> Self {
        let holder = Cmd::new("unshare")
            .args(["--net", "sh", "-c", "echo ready; exec cat"])
            .spawn();
        holder.stdout.wait_for("ready");
        let pair = format!(
            "ip link add eth0 type veth peer eth0 netns {}",
            container.pid
        );
        sh_in(
            holder.pid(),
            &format!("{pair} && ip address add 10.0.0.1/24 dev eth0 && ip link set eth0 up"),
        )
        .ok();
        let inside = "ip address add 10.0.0.2/24 dev eth0 && ip link set eth0 up && ip route add default via 10.0.0.1";
        sh_in(container.pid, inside).ok();
        Self { holder }
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        self.holder.close_stdin();
        self.holder.wait();
    }
}

fn sh_in(pid: u32, script: &str) -> Output {
    Cmd::new("nsenter")
        .args(["--net", "--target", &pid.to_string(), "sh", "-c", script])
        .run()
}

/// Runs `work` on a thread in the network namespace of `pid`.
fn in_network<T: Send>(pid: u32, work: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        setns(
            File::open(format!("/proc/{pid}/ns/net")).unwrap(),
            CloneFlags::CLONE_NEWNET,
        )
        .unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

/// Answers one datagram in the background.
fn answer_once(socket: UdpSocket, answer: impl FnOnce(&[u8]) -> Vec<u8> + Send + 'static) {
    thread::spawn(move || {
        let mut query = [0; 512];
        let (length, client) = socket.recv_from(&mut query).unwrap();
        socket.send_to(&answer(&query[..length]), client).unwrap();
    });
}

/// The answer to a query for an address.
fn with_address(query: &[u8], address: [u8; 4]) -> Vec<u8> {
    let header = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4];
    [&query[..2], &header, &query[12..], &record, &address].concat()
}

const SERVE: &str = "echo page >/dev/shm/index.html; exec httpd -f -p 8080 -h /dev/shm";
const FETCH: &str = "until busybox wget -qO- 10.0.0.2:8080 2>/dev/null; do sleep 0.1; done";

#[on(runsc, microvm)]
fn a_guest_takes_the_network_that_was_made_after_create(runtime: &Runtime) {
    let container = runtime.create(&Bundle::sh(SERVE));
    let neighbour = Neighbour::of(&container);
    container.call("start", &[]).ok();
    assert_eq!(sh_in(neighbour.holder.pid(), FETCH).ok(), "page");
    assert_eq!(container.io.stderr.text(), "");
}

#[on(runsc, microvm)]
fn dockers_resolver_answers_a_guest_and_can_still_ask_outside(runtime: &Runtime) {
    let bundle = Bundle::sh(SERVE);
    let resolv_conf = bundle.path("resolv.conf");
    host::write(&resolv_conf, "", 0o644);
    let container = runtime.create(&bundle.bind(&resolv_conf, "/etc/resolv.conf", &[]));
    let neighbour = Neighbour::of(&container);
    host::write(
        &resolv_conf,
        "nameserver 127.0.0.11\noptions ndots:0\n",
        0o644,
    );
    container.call("start", &[]).ok();

    let bind = |pid, address| in_network(pid, || UdpSocket::bind::<&str>(address).unwrap());
    answer_once(bind(neighbour.holder.pid(), "10.0.0.1:53"), |query| {
        with_address(query, [10, 9, 8, 7])
    });
    let forwarder = bind(container.pid, "0.0.0.0:0");
    answer_once(bind(container.pid, "127.0.0.11:53"), move |query| {
        let mut answer = [0; 512];
        forwarder.send_to(query, "10.0.0.1:53").unwrap();
        let length = forwarder.recv(&mut answer).unwrap();
        answer[..length].to_vec()
    });
    assert_contains(
        &container.exec(["nslookup", "-type=a", "outside.test"]).ok(),
        "10.9.8.7",
    );

    let listener = in_network(container.pid, || {
        TcpListener::bind("127.0.0.11:53").unwrap()
    });
    thread::spawn(move || {
        let (mut stream, mut query) = (listener.accept().unwrap().0, [0; 5]);
        stream.read_exact(&mut query).unwrap();
        stream.write_all(&query.to_ascii_uppercase()).unwrap();
    });
    let by_tcp = "echo long | nc $(awk '/nameserver/ {print $2}' /etc/resolv.conf) 53";
    assert_eq!(container.sh(by_tcp).ok(), "LONG");
    // The host's kernel has the same address, and must not reset the guest's connections.
    assert_eq!(sh_in(neighbour.holder.pid(), FETCH).ok(), "page");
}

#[on(runsc)]
fn the_relay_to_dockers_resolver_carries_150_connections_at_once(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let resolv_conf = bundle.path("resolv.conf");
    host::write(&resolv_conf, "nameserver 127.0.0.11\n", 0o644);
    let container = runtime.create(&bundle.bind(&resolv_conf, "/etc/resolv.conf", &[]));
    let _neighbour = Neighbour::of(&container);
    container.call("start", &[]).ok();
    let listener = in_network(container.pid, || {
        TcpListener::bind("127.0.0.11:53").unwrap()
    });
    thread::spawn(move || {
        for mut stream in Vec::from_iter(listener.incoming().take(150).flatten()) {
            let _ = stream.write_all(b"answer\n");
        }
    });
    let ask = "for n in $(seq 150); do nc 169.254.53.1 53 </dev/null & done | grep -c answer";
    assert_eq!(container.sh(ask).ok(), "150");
}
