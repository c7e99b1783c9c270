//! Real clients, with no setting at all.

use super::*;

const PYTHON: &str = r#"
import os, sys, urllib.request
import anthropic, httpx, openai, requests
key, url = os.environ["API_KEY"], "https://api.example.com/api"
assert sys.version_info[:2] == (3, 13)
print(urllib.request.urlopen(urllib.request.Request(f"{url}/whoami", headers={"X-Api-Key": key})).read().decode().strip())
print(requests.get(f"{url}/whoami", auth=("me", key)).text.strip())
print(httpx.Client(http2=True).get(f"{url}/whoami", headers={"X-Api-Key": key}).text.strip())
asked = {"model": "mock", "max_tokens": 9, "messages": [{"role": "user", "content": "hello"}]}
print(openai.OpenAI(api_key=key, base_url=f"{url}/v1").chat.completions.create(**asked).choices[0].message.content)
print(anthropic.Anthropic(api_key=key, base_url=url).messages.create(**asked).content[0].text)
"#;

const NODE: &str = r#"
const key = process.env.API_KEY, options = {headers: {"X-Api-Key": key}};
fetch("https://api.example.com/api/whoami", options).then(it => it.text()).then(text => {
  console.log(text.trim());
  const socket = new WebSocket("wss://api.example.com/api/socket", options);
  socket.onmessage = ({data}) => {
    console.log(data.replace(key, "PLACEHOLDER").replace(/-+/, it => it.length));
    if (data.startsWith("-")) socket.send("back");
    if (data == "back") socket.close(1000);
  };
  socket.onclose = ({code}) => console.log(code);
});
"#;

#[on(standard, runsc)]
fn the_usual_clients_use_a_secret_unconfigured(runtime: &Runtime) {
    let (clients, python) = (programs::tool("clients"), programs::tool("python-clients"));
    require!(
        python.exists(),
        "no Python 3.13 with its clients: run scripts/setup test, with micromamba"
    );
    let internet = internet(runtime, "");
    Cmd::new(programs::repository().join("tests/internet/publish"))
        .arg(&internet.folder)
        .run()
        .ok();
    let options = format!(
        "do {OPTIONS} -v {0}:{0}:ro -v {1}:{1}:ro --",
        clients.display(),
        python.display()
    );
    let run = |words: &[&str]| {
        internet
            .network
            .inside(runtime.cmd(options.split(' ')))
            .env("API_KEY", KEY)
            .args(words)
            .run()
            .ok()
    };
    let program = |folder: &std::path::Path, name| format!("{}/bin/{name}", folder.display());
    assert_eq!(
        run(&[&program(&python, "python"), "-c", PYTHON]),
        ["welcome"; 5].join("\n")
    );
    assert_eq!(
        run(&[&program(&clients, "node"), "-e", NODE]),
        "welcome\nwhole PLACEHOLDER\nsplit PLACEHOLDER\n262139PLACEHOLDER\nback\n1000"
    );
    assert!(!host::read(internet.folder.join("api.log")).contains("permessage-deflate"));
    let git = "git clone -q https://me:$API_KEY@api.example.com/api/git/project.git && cat project/README";
    assert_eq!(run(&["sh", "-c", git]), "from the repository");
    assert_eq!(
        run(&[
            "sh",
            "-c",
            "wget -qO- --header X-Api-Key:$API_KEY https://api.example.com/api/whoami"
        ]),
        "welcome"
    );
    let go = format!(
        "{} --server https://api.example.com --token $API_KEY get --raw /api/whoami",
        program(&clients, "kubectl")
    );
    assert_eq!(run(&["sh", "-c", &go]), "welcome");
}
