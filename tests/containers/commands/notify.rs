//! `NOTIFY_SOCKET`, with the test in systemd's place.

use std::os::unix::net::UnixDatagram;

use crate::support::*;

/// Says much that is not its to say, and then that it is ready.
const SERVICE: &str = "probe notify 'MAINPID=1\nFDSTORE=1'; echo starting; read line; probe notify READY=1; exec sleep 3600";

struct Manager(UnixDatagram, String);

impl Manager {
    fn new(runtime: &Runtime) -> Self {
        let path = runtime.path("notify").display().to_string();
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        Self(socket, path)
    }

    fn over(&self, command: Cmd) -> Cmd {
        command.env("NOTIFY_SOCKET", &self.1)
    }

    /// The words up to the barrier.
    fn hear(&self) -> Vec<String> {
        let (mut words, mut message) = (Vec::new(), [0; 4096]);
        while words.last().is_none_or(|it| it != "BARRIER=1") {
            let length = self.0.recv(&mut message).unwrap();
            words.extend(
                str::from_utf8(&message[..length])
                    .unwrap()
                    .lines()
                    .map(String::from),
            );
        }
        words
    }
}

fn ready(pid: u32) -> [String; 3] {
    [
        "READY=1".into(),
        format!("MAINPID={pid}"),
        "BARRIER=1".into(),
    ]
}

#[on(trusted, standard, runc)]
fn start_returns_once_the_workload_is_ready_and_passes_on_nothing_else(runtime: &Runtime) {
    let manager = Manager::new(runtime);
    let container = runtime.launch(manager.over(runtime.cmd(["create"])), &Bundle::sh(SERVICE));
    let mut start = manager.over(container.cmd("start", &[])).spawn();
    container.wait_for("starting");
    assert!(!start.has_ended());
    container.io.send("\n");
    assert_eq!(manager.hear(), ready(container.pid));
    start.wait().ok();
}

#[on(trusted, standard, runc)]
fn without_a_manager_there_is_no_socket_and_a_workload_may_end_unready(runtime: &Runtime) {
    let manager = Manager::new(runtime);
    let container = runtime.create(&Bundle::sh("echo \"<$NOTIFY_SOCKET>\""));
    container.call("start", &[]).ok();
    assert_eq!(container.wait().ok(), "<>");
    // runc waits for as long as the process has not been reaped.
    if runtime.target != Target::Runc {
        let run = manager.over(runtime.cmd(["run", "--detach"]));
        assert_eq!(
            runtime
                .launch(run, &Bundle::sh("echo $NOTIFY_SOCKET"))
                .wait()
                .ok(),
            "/run/notify/notify.sock"
        );
    }
}

#[on(standard)]
fn run_names_itself_as_the_service_for_any_kind_of_user(runtime: &Runtime) {
    let manager = Manager::new(runtime);
    for keys in ["", "root_user = 'contain'", "read_only_root = true"] {
        runtime.tier_policy(keys);
        let bundle = Bundle::sh(
            "probe notify READY=1; read line; probe notify STOPPING=1; rm $NOTIFY_SOCKET",
        );
        let mut run = manager.over(runtime.run_cmd(&bundle, &[])).spawn();
        assert_eq!(manager.hear(), ready(run.pid()));
        run.send("\n");
        assert_eq!(run.wait().fails("Read-only").stderr.lines().count(), 1);
    }
}

#[on(runsc, microvm)]
fn a_guest_warns_that_it_cannot_say_it_is_ready(runtime: &Runtime) {
    let manager = Manager::new(runtime);
    let output = manager
        .over(runtime.run_cmd(&Bundle::sh("echo \"<$NOTIFY_SOCKET>\""), &[]))
        .run();
    assert_eq!(output.ok(), "<>");
    assert_contains(&output.stderr, "can't relay NOTIFY_SOCKET");
}
