// Reads the wall clock as often as each line says.
require("net").createServer((peer) => {
  peer.on("error", () => {});
  peer.on("data", (line) => {
    let sum = 0;
    for (let left = parseInt(line); left > 0; left--) sum += Date.now();
    peer.end(sum >= 0 ? "done\n" : "");
  });
}).listen(Number(process.argv[2]), "127.0.0.1");
