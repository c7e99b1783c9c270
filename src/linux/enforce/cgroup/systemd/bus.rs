//! A blocking D-Bus connection to a systemd manager.
//!
//! zbus encodes and decodes the messages, but its own connection is not used: that starts threads
//! which never end, and the runtime has to be single-threaded at every clone.

use std::collections::VecDeque;
use std::env;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::zvariant::serialized::{Context as Encoding, Data};
use zbus::zvariant::{DynamicType, Endian, OwnedObjectPath, OwnedValue, Type, Value};

use base::error::{Context, Error, Result, ensure};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A bus name, an object and an interface.
pub type Target = (&'static str, &'static str, &'static str);
const SYSTEMD: (&str, &str) = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1");
pub const MANAGER: Target = (SYSTEMD.0, SYSTEMD.1, "org.freedesktop.systemd1.Manager");
const PROPERTIES: Target = (SYSTEMD.0, SYSTEMD.1, "org.freedesktop.DBus.Properties");
const DBUS: &str = "org.freedesktop.DBus";
const BROKER: Target = (DBUS, "/org/freedesktop/DBus", DBUS);

// The codes of header fields.
const MEMBER: u8 = 3;
const ERROR_NAME: u8 = 4;
const REPLY_SERIAL: u8 = 5;

pub struct Bus {
    socket: BufReader<UnixStream>,
    /// `JobRemoved` signals that arrived while a reply was awaited.
    finished_jobs: VecDeque<Message>,
}

pub struct Message {
    fields: Vec<(u8, OwnedValue)>,
    body: Data<'static, 'static>,
}

impl Bus {
    /// Prefers the manager's own socket, which needs no broker and saves two round trips.
    pub fn connect(user: bool) -> Result<Self> {
        let (folder, broker) = if user {
            let usual = || format!("/run/user/{}", rustix::process::getuid().as_raw()).into();
            (env::var_os("XDG_RUNTIME_DIR").unwrap_or_else(usual), "bus")
        } else {
            ("/run".into(), "dbus/system_bus_socket")
        };
        let [direct, broker] = ["systemd/private", broker].map(|it| Path::new(&folder).join(it));
        if let Ok(bus) = Self::authenticate(&direct) {
            return Ok(bus);
        }
        let mut bus = Self::authenticate(&broker)
            .with_context(|| format!("connect to systemd at {}", broker.display()))?;
        bus.call(BROKER, "Hello", &())?.check()?;
        let rule = format!("type='signal',sender='{}',member='JobRemoved'", SYSTEMD.0);
        bus.call(BROKER, "AddMatch", &(rule,))?.check()?;
        Ok(bus)
    }

    /// Names no uid: the server takes it from the socket, which is right in a user namespace too.
    fn authenticate(path: &Path) -> Result<Self> {
        let mut socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
        let mut socket = BufReader::new(socket);
        for expected in ["DATA", "OK "] {
            let mut line = String::new();
            socket.read_line(&mut line)?;
            let is_accepted = line.starts_with(expected);
            ensure!(is_accepted, "authentication failed: {line:?}");
        }
        Ok(Self {
            socket,
            finished_jobs: VecDeque::new(),
        })
    }

    /// Returns the reply, which may be an error.
    pub fn call<A>(&mut self, target: Target, method: &str, arguments: &A) -> Result<Message>
    where
        A: Serialize + DynamicType,
    {
        let (name, object, interface) = target;
        let request = zbus::Message::method_call(object, method)
            .and_then(|it| it.destination(name)?.interface(interface)?.build(arguments))
            .map_err(malformed)?;
        self.socket.get_mut().write_all(request.data())?;
        let serial = Value::U32(request.primary_header().serial_num().get());
        loop {
            let message = self.receive()?;
            if message.field(REPLY_SERIAL) == Some(&serial) {
                return Ok(message);
            }
            if message.is_job_removed() {
                self.finished_jobs.push_back(message);
            }
        }
    }

    pub fn manager_property(&mut self, name: &str) -> Result<String> {
        let value: OwnedValue = self.call(PROPERTIES, "Get", &(MANAGER.2, name))?.body()?;
        value.try_into().map_err(malformed)
    }

    /// Waits until the job that `reply` names has succeeded.
    pub fn finish_job(&mut self, reply: Message) -> Result<()> {
        let job: OwnedObjectPath = reply.body()?;
        loop {
            let queued = self.finished_jobs.pop_front();
            let message = queued.map_or_else(|| self.receive(), Ok)?;
            if message.is_job_removed() {
                let (_, finished, _, result): (u32, OwnedObjectPath, String, String) =
                    message.body()?;
                if finished == job {
                    ensure!(result == "done", "systemd's job ended as {result:?}");
                    return Ok(());
                }
            }
        }
    }

    fn receive(&mut self) -> Result<Message> {
        let mut take = |bytes: &mut [u8]| self.socket.read_exact(bytes).context("wait for systemd");
        let mut header = vec![0; 16];
        take(&mut header)?;
        let is_big = header[0] == b'B';
        let endian = if is_big { Endian::Big } else { Endian::Little };
        let encoding = Encoding::new_dbus(endian, 0);
        let mut body = vec![0; endian.read_u32(&header[4..]) as usize];
        let fields_length = endian.read_u32(&header[12..]) as usize;
        header.resize(16 + fields_length.next_multiple_of(8), 0);
        take(&mut header[16..])?;
        take(&mut body)?;
        type Header = (u32, u32, u32, Vec<(u8, OwnedValue)>);
        let header = Data::new(header, encoding);
        let ((.., fields), _): (Header, _) = header.deserialize().map_err(malformed)?;
        let body = Data::new(body, encoding);
        Ok(Message { fields, body })
    }
}

impl Message {
    /// Whether this is systemd's error of that name.
    pub fn is_error(&self, name: &str) -> bool {
        self.field(ERROR_NAME) == Some(&Value::from(format!("{}.{name}", SYSTEMD.0)))
    }

    /// Fails if this reply is an error.
    pub fn check(&self) -> Result<()> {
        let error = |name: &Value| Error::new(self.decode().unwrap_or_else(|_| name.to_string()));
        self.field(ERROR_NAME).map(error).map_or(Ok(()), Err)
    }

    fn body<T: DeserializeOwned + Type>(self) -> Result<T> {
        self.check().and_then(|()| self.decode())
    }

    fn decode<T: DeserializeOwned + Type>(&self) -> Result<T> {
        Ok(self.body.deserialize().map_err(malformed)?.0)
    }

    fn is_job_removed(&self) -> bool {
        self.field(MEMBER) == Some(&Value::from("JobRemoved"))
    }

    fn field(&self, code: u8) -> Option<&Value<'static>> {
        let (_, value) = self.fields.iter().find(|(it, _)| *it == code)?;
        Some(value)
    }
}

fn malformed(error: impl std::fmt::Display) -> Error {
    Error::new(format!("malformed D-Bus message: {error}"))
}
