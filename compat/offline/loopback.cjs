// Loaded into each Node.js client. It blocks connections to other hosts, and makes servers listen on loopback.
const net = require("node:net");

function checkHost(host = "localhost") {
  if (!["localhost", "127.0.0.1", "::1"].includes(host)) {
    throw new Error(`The compatibility suite blocks connections to ${host}.`);
  }
}

const { connect } = net.Socket.prototype;
net.Socket.prototype.connect = function (...parameters) {
  // `net.connect` passes its arguments as one array.
  const [options, host] = parameters.flat();
  checkHost((typeof host === "string" ? host : options.host) ?? undefined);
  return connect.apply(this, parameters);
};

// Portkey has no option for its address, and would listen on every interface.
const { listen } = net.Server.prototype;
net.Server.prototype.listen = function (port, ...parameters) {
  return typeof port === "number"
    ? listen.call(this, port, "127.0.0.1", parameters.find((parameter) => typeof parameter === "function"))
    : listen.call(this, port, ...parameters);
};

module.exports = { checkHost };
