//! A client of `stockade api`, written from docs/api.md.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;

use serde_json::{Value, json};

use super::{Cmd, patience};

pub const WINDOW: usize = 1 << 20;

/// All that has come for one request.
#[derive(Debug, Default)]
pub struct Heard {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub warnings: Vec<String>,
    /// Beyond the credit that its input began with.
    pub credit: usize,
    /// The last message, or null.
    pub answer: Value,
}

impl Heard {
    #[track_caller]
    pub fn value(&self) -> &Value {
        assert_eq!(self.answer["type"], "result", "{}", self.answer);
        &self.answer["value"]
    }

    #[track_caller]
    pub fn fails(&self, kind: &str, part: &str) -> &Value {
        assert_eq!(self.answer["kind"], kind, "{}", self.answer);
        super::assert_contains(self.answer["message"].as_str().unwrap(), part);
        &self.answer
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim().into()
    }
}

pub struct Client {
    pub server: Child,
    pub socket: UnixStream,
    pub heard: HashMap<u32, Heard>,
    /// The request whose output gets no more credit.
    pub stalled: Option<u32>,
    last_id: u32,
}

impl Client {
    /// `stockade` is the binary with its global options.
    pub fn new(stockade: Cmd) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        socket.set_write_timeout(Some(patience())).unwrap();
        let stream = || OwnedFd::from(theirs.try_clone().unwrap());
        let mut command = stockade.arg("api").command();
        let server = command.stdin(stream()).stdout(stream()).spawn().unwrap();
        let mut client = Self {
            server,
            socket,
            heard: HashMap::new(),
            stalled: None,
            last_id: 0,
        };
        assert_eq!(client.wait(0).answer["versions"], json!([1]));
        client
    }

    pub fn send(&mut self, lane: u8, id: u32, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        let frame = [&[lane][..], &id.to_be_bytes(), &length, payload].concat();
        self.socket.write_all(&frame).unwrap();
    }

    pub fn say(&mut self, id: u32, message: Value) {
        self.send(0, id, message.to_string().as_bytes());
    }

    pub fn begin(&mut self, method: &str, mut fields: Value) -> u32 {
        (fields["type"], fields["method"]) = ("request".into(), method.into());
        self.last_id += 1;
        self.say(self.last_id, fields);
        self.last_id
    }

    #[track_caller]
    fn receive(&mut self) {
        let mut header = [0; 9];
        self.socket.read_exact(&mut header).unwrap();
        let [id, length] =
            [1, 5].map(|at| u32::from_be_bytes(header[at..at + 4].try_into().unwrap()));
        let mut payload = vec![0; length as usize];
        self.socket.read_exact(&mut payload).unwrap();
        let (heard, lane) = (self.heard.entry(id).or_default(), header[0]);
        assert!(heard.answer.is_null(), "a frame came after the answer");
        if lane != 0 {
            if lane == 2 {
                &mut heard.stdout
            } else {
                &mut heard.stderr
            }
            .extend(payload);
            if self.stalled != Some(id) {
                self.say(id, json!({"type": "credit", "lane": lane, "bytes": length}));
            }
            return;
        }
        let message: Value = serde_json::from_slice(&payload).unwrap();
        match message["type"].as_str().unwrap() {
            "warning" => heard
                .warnings
                .push(message["message"].as_str().unwrap().into()),
            "credit" => heard.credit += message["bytes"].as_u64().unwrap() as usize,
            "hello" | "result" | "error" => heard.answer = message,
            _ => {}
        }
    }

    #[track_caller]
    pub fn receive_until(&mut self, id: u32, is_enough: impl Fn(&Heard) -> bool) {
        while !is_enough(self.heard.entry(id).or_default()) {
            assert!(
                self.heard[&id].answer.is_null(),
                "{}",
                self.heard[&id].answer
            );
            self.receive();
        }
    }

    #[track_caller]
    pub fn wait(&mut self, id: u32) -> Heard {
        self.receive_until(id, |heard| !heard.answer.is_null());
        self.heard.remove(&id).unwrap()
    }

    /// Sends a request's first input, and does not end it.
    #[track_caller]
    pub fn write(&mut self, id: u32, input: &[u8]) {
        let mut sent = 0;
        for piece in input.chunks(100_000) {
            sent += piece.len();
            self.receive_until(id, |heard| sent <= WINDOW + heard.credit);
            self.send(1, id, piece);
        }
    }

    #[track_caller]
    pub fn call_with(&mut self, method: &str, fields: Value, input: &[u8]) -> Heard {
        let id = self.begin(method, fields);
        self.write(id, input);
        self.send(1, id, &[]);
        self.wait(id)
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, fields: Value) -> Heard {
        self.call_with(method, fields, &[])
    }

    /// Starts a script, and returns once it has printed something.
    #[track_caller]
    pub fn start(&mut self, name: &str, script: &str) -> u32 {
        let id = self.begin(
            "sandbox.exec",
            json!({"name": name, "command": ["sh", "-c", script]}),
        );
        self.receive_until(id, |heard| !heard.stdout.is_empty());
        id
    }

    /// Hangs up, and returns the server's exit status.
    pub fn leave(&mut self) -> Option<i32> {
        let _ = self.socket.shutdown(Shutdown::Both);
        super::poll(|| self.server.try_wait().unwrap())?.code()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.leave().is_none() {
            let _ = self.server.kill();
        }
    }
}
