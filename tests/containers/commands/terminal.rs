//! Terminals, in the foreground and through a console socket.

use rustix::termios::{LocalModes, tcgetattr};

use crate::support::*;

/// Ends with 7 after a line of input, and reports its size at first and when it changes.
const SESSION: &str = "trap 'stty size' WINCH; stty size; echo up; \
                       until read word; do :; done; echo \"got $word\"; exit 7";

fn with_terminal(bundle: Bundle) -> Bundle {
    bundle.set("/process/terminal", true)
}

fn converse(terminal: &Terminal) {
    terminal.screen.wait_for("up");
    terminal.resize(50, 132);
    terminal.screen.wait_for("50 132");
    terminal.send("hello\n");
    terminal.screen.wait_for("got hello\r\n");
}

#[on(trusted, standard, runsc, runc)]
fn the_console_socket_receives_the_containers_terminal(runtime: &Runtime) {
    let socket = ConsoleSocket::listen();
    let size = json!({"height": 10, "width": 110});
    let bundle = with_terminal(Bundle::sh(SESSION)).set("/process/consoleSize", size);
    let create = runtime.cmd(["create", "--console-socket", socket.path()]);
    let container = runtime.launch(create, &bundle);
    let terminal = socket.terminal();
    container.call("start", &[]).ok();
    terminal.screen.wait_for("10 110");
    converse(&terminal);
    container.wait().exits(7);
}

#[on(trusted, standard, runsc, runc)]
fn the_console_socket_receives_an_execs_terminal(runtime: &Runtime) {
    let (socket, container) = (ConsoleSocket::listen(), runtime.start(&Bundle::idle()));
    let flags = ["--tty", "--console-socket", socket.path()];
    let process = container.exec_detached(&flags, &["sh", "-c", SESSION]);
    let terminal = socket.terminal();
    converse(&terminal);
    process.wait().exits(7);
}

#[on(trusted, standard, runsc, microvm, runc)]
fn a_foreground_terminal_follows_the_callers_and_is_restored(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.cmd("exec", &["-t"]).args(["sh", "-c", SESSION]);
    for command in [
        runtime.run_cmd(&with_terminal(Bundle::sh(SESSION)), &[]),
        exec,
    ] {
        let terminal = Terminal::open();
        let is_raw = || {
            !tcgetattr(&terminal.master)
                .unwrap()
                .local_modes
                .contains(LocalModes::ICANON)
        };
        let mut running = command.spawn_on(&terminal);
        wait_until("the caller's terminal is raw", is_raw);
        converse(&terminal);
        running.wait().exits(7);
        assert!(!is_raw());
    }
}

#[on(trusted, standard, runsc, runc)]
fn control_c_interrupts_the_foreground_job(runtime: &Runtime) {
    let (terminal, container) = (Terminal::open(), runtime.start(&Bundle::idle()));
    let exec = container
        .cmd("exec", &["-t"])
        .args(["sh", "-c", "echo up; exec tr a-z A-Z"]);
    let mut running = exec.spawn_on(&terminal);
    terminal.screen.wait_for("up");
    // Until the shell has become the program, it may lose a ^C.
    terminal.send("now\n");
    terminal.screen.wait_for("NOW");
    terminal.send("\x03");
    running.wait().exits(130);
}

#[on(trusted, standard, runsc, runc)]
fn a_console_socket_goes_with_a_detached_terminal_and_nothing_else(runtime: &Runtime) {
    let socket = ConsoleSocket::listen();
    let create = runtime.with_bundle(runtime.cmd(["create"]), &with_terminal(Bundle::idle()));
    create.run().fails("console socket");
    let create = runtime.cmd(["create", "--console-socket", socket.path()]);
    runtime
        .with_bundle(create, &Bundle::idle())
        .run()
        .fails("console socket");
}

#[on(trusted, standard, runc)]
fn a_terminal_comes_from_the_containers_devpts_and_belongs_to_the_user(runtime: &Runtime) {
    let script = "echo $(tty) $(stat -c %u:%g $(tty)) $(stat -c %t:%T /dev/console) </dev/tty; \
                      read line";
    let socket = ConsoleSocket::listen();
    let run = runtime.cmd(["run", "--detach", "--console-socket", socket.path()]);
    let container = runtime.launch(run, &with_terminal(Bundle::sh(script)).user(1000, 100));
    let first = socket.terminal();
    first.screen.wait_for("/dev/pts/0 1000:5 88:0");

    let second = Terminal::open();
    let exec = container
        .cmd("exec", &["-t", "-u", "7"])
        .args(["sh", "-c", script]);
    let _running = exec.spawn_on(&second);
    second.screen.wait_for("/dev/pts/1 7:5 88:0");
}

#[on(trusted, standard, runc)]
fn exec_has_no_terminal_unless_it_asks(runtime: &Runtime) {
    let socket = ConsoleSocket::listen();
    let run = runtime.cmd(["run", "--detach", "--console-socket", socket.path()]);
    let container = runtime.launch(run, &with_terminal(Bundle::idle()));
    container
        .exec(["probe", "report"])
        .report()
        .has(&[("fd.0", "p"), ("fd.1", "p")]);
}

#[on(trusted, standard, runc)]
fn a_foreground_terminal_works_when_stdio_is_redirected(runtime: &Runtime) {
    let (bundle, terminal) = (
        with_terminal(Bundle::sh("tty; seq 20000")),
        Terminal::open(),
    );
    let log = bundle.path("log");
    let run = runtime
        .run_cmd(&bundle, &[])
        .after(&format!("exec </dev/null &>{log:?}"));
    run.spawn_on(&terminal).wait().ok();
    let text = host::read(log);
    assert!(
        text.starts_with("/dev/pts/0") && text.ends_with("\n20000"),
        "{text:.99}"
    );
}
