//! Many connections to a published port, and many commands, at once.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

/// Echoes on the address and with the queue that it is given, and says goodbye to a client that has finished.
const SERVER: &str = r#"
import resource, selectors, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
listener, all = socket.create_server((sys.argv[1], 8000), family=family, backlog=int(sys.argv[2])), selectors.DefaultSelector()
all.register(listener, selectors.EVENT_READ)
while True:
    for key, _ in all.select():
        if key.fileobj is listener:
            all.register(listener.accept()[0], selectors.EVENT_READ)
        elif data := key.fileobj.recv(1 << 16):
            key.fileobj.sendall(data)
        else:
            key.fileobj.sendall(b"bye")
            all.unregister(key.fileobj).fileobj.close()
"#;

/// Ends its half of one connection at once, and reads only when a tunnel with no client would have ended.
const SLOW_SERVER: &str = r#"
import socket, time
listener = socket.create_server(("127.0.0.1", 8000))
listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
print("ready", flush=True)
client = listener.accept()[0]
client.shutdown(socket.SHUT_WR)
time.sleep(3)
print(len(client.makefile("rb").read()))
"#;

/// With the limit on descriptors that a login shell has.
fn usual_sandbox(runtime: &Runtime, options: &str) -> Sandbox {
    let stockade = runtime.stockade().after("ulimit -Sn 1024; ulimit -Hn 4096");
    Sandbox::create(stockade, runtime.new_id(), options)
}

/// Returns the port on the host.
fn serve(runtime: &Runtime, sandbox: &Sandbox, options: &str) -> u16 {
    let start = ["--", "sh", "-c", r#"python3 -c "$0" $1 &"#, SERVER, options];
    sandbox.cmd("exec", start).run().ok();
    let port = published_port(runtime);
    wait_until("the server answers", || say_goodbye(connect(port)));
    port
}

fn published_port(runtime: &Runtime) -> u16 {
    let port = &listed(runtime.stockade(), "sandbox")[0]["ports"][0]["host"];
    port.as_u64().unwrap() as u16
}

fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    stream
}

fn say_goodbye(mut stream: TcpStream) -> bool {
    let mut answer = String::new();
    let ended = stream.shutdown(Shutdown::Write);
    ended
        .and_then(|()| stream.read_to_string(&mut answer))
        .is_ok()
        && answer == "bye"
}

#[on(standard, runsc, microvm)]
fn a_port_serves_1200_connections_at_once_and_resets_the_next(runtime: &Runtime) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let sandbox = usual_sandbox(runtime, "--publish 8000");
    let port = serve(runtime, &sandbox, "127.0.0.1 2000");
    let mut all = Vec::new();
    for _ in 0..12 {
        let batch = [(); 100].map(|()| connect(port));
        (all.len()..)
            .zip(&batch)
            .for_each(|(number, mut it)| write!(it, "{number:04}").unwrap());
        for mut stream in batch {
            let mut echo = [0; 4];
            stream
                .read_exact(&mut echo)
                .unwrap_or_else(|error| panic!("connection {}: {error}", all.len() + 1));
            assert_eq!(echo, format!("{:04}", all.len()).as_bytes());
            all.push(stream);
        }
    }
    let refused = TcpStream::connect(("127.0.0.1", port)).and_then(|mut it| {
        it.set_read_timeout(Some(patience()))?;
        it.read(&mut [0])
    });
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(sandbox.sh("echo ran").ok(), "ran");
    assert!(say_goodbye(all.swap_remove(0)));
    assert!(say_goodbye(connect(port)));
}

#[on(standard, runsc)]
fn a_burst_of_clients_gets_through_to_a_server_with_a_short_queue(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000");
    let port = serve(runtime, &sandbox, "127.0.0.1 2");
    std::thread::scope(|scope| {
        for stream in [(); 100].map(|()| connect(port)) {
            scope.spawn(|| assert!(say_goodbye(stream)));
        }
    });
}

#[on(standard, runsc)]
fn a_client_that_leaves_with_both_directions_full_frees_its_server(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000");
    let port = serve(runtime, &sandbox, "127.0.0.1 10");
    let mut stream = connect(port);
    // It reads none of the echo, so in the end the server blocks in its write, and reads no more.
    stream
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    while stream.write(&[0; 1 << 16]).is_ok() {}
    assert_eq!(sandbox.count("python3"), 1);
    drop(stream);
    // It gets the end of the stream, or a reset, which it does not survive.
    wait_until("the server has learnt of it", || {
        say_goodbye(connect(port)) || sandbox.count("python3") == 0
    });
}

#[on(standard, runsc)]
fn an_upload_arrives_whole_at_a_slow_server_that_has_nothing_to_say(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000");
    let mut server = sandbox
        .cmd("exec", ["--", "python3", "-c", SLOW_SERVER])
        .spawn();
    server.stdout.wait_for("ready");
    // More than the sockets inside hold, so that the end of it waits in the tunnel.
    connect(published_port(runtime))
        .write_all(&[0; 150_000])
        .unwrap();
    assert_eq!(server.wait().ok(), "ready\n150000");
}

#[on(standard, runsc)]
fn a_port_carries_long_streams_whole_to_a_server_on_ipv6(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000");
    let port = serve(runtime, &sandbox, "::1 10");
    let sent = Vec::from_iter((0..8u32 << 20).map(|it| (it % 251) as u8));
    std::thread::scope(|scope| {
        for mut stream in [(); 4].map(|()| connect(port)) {
            let (mut writer, sent) = (stream.try_clone().unwrap(), &sent);
            scope.spawn(move || {
                writer
                    .write_all(sent)
                    .and_then(|()| writer.shutdown(Shutdown::Write))
                    .unwrap()
            });
            scope.spawn(move || {
                let mut echo = Vec::new();
                stream.read_to_end(&mut echo).unwrap();
                assert!(echo.strip_suffix(b"bye") == Some(sent));
            });
        }
    });
}

#[on(standard)]
fn a_connection_keeps_a_sandbox_from_being_idle(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--publish 8000 --idle-timeout 3s");
    let stream = connect(serve(runtime, &sandbox, "127.0.0.1 2000"));
    let _unused = runtime.sandbox("--idle-timeout 4s");
    wait_until("the other one has gone", || {
        listed(runtime.stockade(), "sandbox").len() < 2
    });
    assert!(say_goodbye(stream));
    wait_for_empty_state(runtime);
}

#[on(standard)]
fn only_the_cap_on_processes_limits_the_commands_at_once(runtime: &Runtime) {
    let sandbox = usual_sandbox(runtime, "");
    let command = || {
        sandbox
            .cmd("exec", ["--", "sh", "-c", "ulimit -n; exec cat"])
            .spawn()
    };
    let mut all = Vec::from_iter((0..200).map(|_| command()));
    all.iter().for_each(|it| drop(it.stdout.wait_for("1024\n")));
    all.iter_mut().for_each(Running::close_stdin);
    all.iter_mut().for_each(|it| drop(it.wait().ok()));
}
