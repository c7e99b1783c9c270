// node files.js, in the folder of a test internet: a file server on port 8443, for HTTP/1.1 and HTTP/2.
// It honours ranges, and has a path for each way of keeping a gateway's buffers full. Port 8444 does that without TLS.
const fs = require("fs"), http2 = require("http2"), net = require("net"), zlib = require("zlib");

const BLOCK = Buffer.alloc(1 << 16, "-");
const PACKED = zlib.gzipSync(Buffer.alloc(8 << 20, "-"));
const FRAME = Buffer.concat([Buffer.from([0x82, 127, 0, 0, 0, 0, 0, 4, 0, 0]), Buffer.alloc(1 << 18, "-")]);

function flood(stream, block) {
  const more = () => { while (stream.write(block)); };
  stream.on("drain", more).on("error", () => {});
  more();
}

function send(request, response, body) {
  const asked = request.headers["x-ms-range"] ?? request.headers["x-range"] ?? request.headers.range;
  if (!asked || (request.headers["if-range"] ?? '"now"') !== '"now"') {
    return response.writeHead(200, { "content-length": body.length, etag: '"now"' }).end(body);
  }
  const spans = asked.split("=")[1].split(",").map((span) => {
    const [first, last] = span.trim().split("-");
    const end = first && last ? Math.min(+last + 1, body.length) : body.length;
    return [first ? +first : Math.max(body.length - last, 0), end];
  });
  const range = ([start, end]) => `bytes ${start}-${end - 1}/${body.length}`;
  if (spans[0][0] >= body.length) {
    response.writeHead(416, { "content-range": `bytes */${body.length}` }).end();
  } else if (spans.length > 1) {
    const parts = spans.map((it) => `--part\r\nContent-Range: ${range(it)}\r\n\r\n${body.subarray(...it)}\r\n`);
    response.writeHead(206, { "content-type": "multipart/byteranges; boundary=part" }).end(parts.join("") + "--part--\r\n");
  } else {
    const part = body.subarray(...spans[0]);
    fs.appendFileSync("parts.log", `${part.length}\n`);
    response.writeHead(206, { "content-range": range(spans[0]), "content-length": part.length }).end(part);
  }
}

function serve(request, response) {
  if (request.url === "/never") return;
  if (request.url === "/endless") return flood(response, BLOCK);
  if (request.url === "/packed") return flood(response.writeHead(200, { "content-encoding": "gzip" }), PACKED);
  if (request.url === "/echo") return send(request, response, Buffer.from(request.headers["x-api-key"]));
  send(request, response, fs.readFileSync(`www${request.url}`));
}

const keys = { key: fs.readFileSync("server.key"), cert: fs.readFileSync("server.pem") };
const server = http2.createSecureServer({ ...keys, allowHTTP1: true, maxSessionMemory: 1000 }, serve);
server.on("upgrade", (_, socket) => {
  socket.write("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n");
  flood(socket, FRAME);
});
net.createServer({ pauseOnConnect: true }, (socket) => flood(socket, BLOCK)).listen({ port: 8444, backlog: 2048 });
server.listen({ port: 8443, backlog: 2048 }, () => console.log("ready"));
