// node -e THIS KIND=COUNT...: opens connections that send without end and take nothing, until each has been answered.
// After a line on its input, it shows that the HTTP/2 downloads go on.
const http2 = require("http2"), net = require("net"), tls = require("tls"), dgram = require("dgram");
const { once } = require("events");

const [HOST, BLOCK, downloads] = ["api.example.com", Buffer.alloc(1 << 16, "-"), []];

function flood(stream) {
  const more = () => { while (stream.write(BLOCK)); };
  stream.on("drain", more);
  more();
}

function http1(head) {
  const socket = tls.connect({ host: HOST, servername: HOST, port: 8443 });
  socket.write(`${head}\r\nHost: ${HOST}\r\n\r\n`);
  flood(socket);
  return once(socket, "readable");
}

function streams(count, path, isUpload) {
  const session = http2.connect(`https://${HOST}:8443`, { maxSessionMemory: 1000 });
  // Some may have to wait for their turn, and one never has to.
  return Promise.any(Array.from({ length: count }, async () => {
    const stream = session.request({ ":path": path, ":method": isUpload ? "POST" : "GET" });
    if (isUpload) flood(stream);
    await once(stream, "response");
    if (count === 1) downloads.push(stream);
  }));
}

const KINDS = {
  http1: () => http1("POST /endless HTTP/1.1\r\nContent-Length: 9999999999"),
  websocket: () => http1("GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade"),
  http2: () => streams(1, "/endless"),
  streams: () => streams(100, "/endless"),
  gzip: () => streams(20, "/packed"),
  uploads: () => streams(4, "/endless", true),
  async plain() {
    const socket = net.connect(8444, HOST);
    await once(socket, "readable");
    // This end's buffers would take megabytes, and TCP's memory is the whole machine's.
    socket.write("unknown protocol\n" + "-".repeat(512 << 10));
  },
  async heads() {
    const socket = net.connect(80, HOST);
    await once(socket, "connect");
    socket.write(`GET / HTTP/1.1\r\nX-Long: ${"-".repeat(60000)}`);
  },
  async udp() {
    const socket = dgram.createSocket("udp4");
    socket.send(BLOCK.subarray(0, 1000), 7, "203.0.113.20");
    await once(socket, "message");
  },
};

(async () => {
  for (const [kind, count] of process.argv.slice(1).map((it) => it.split("="))) {
    for (let left = +count; left > 0; left -= 16) {
      await Promise.all(Array.from({ length: Math.min(left, 16) }, KINDS[kind]));
    }
  }
  console.log("stalled");
  await once(process.stdin, "data");
  for (const stream of downloads.filter((_, index) => index % 50 === 0)) {
    let count = 0;
    for await (const part of stream) if ((count += part.length) > 2 << 20) break;
    if (count <= 2 << 20) throw new Error("a download was cut short");
  }
  console.log("resumed");
  process.exit();
})();
