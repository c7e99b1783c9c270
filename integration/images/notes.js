// An MCP server with one tool, which keeps a note beside this file.
const fs = require("fs");

const notes = `${__dirname}/notes.txt`;
fs.appendFileSync(notes, "");

const methods = {
  initialize: ({ protocolVersion }) => ({
    protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "notes", version: "1" },
  }),
  "tools/call": (call) => {
    fs.appendFileSync(notes, call.arguments.text);
    return { content: [{ type: "text", text: `kept ${fs.readFileSync(notes)}` }] };
  },
};

require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, result: methods[method](params) }));
});
