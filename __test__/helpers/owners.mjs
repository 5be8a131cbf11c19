// Programs for a peer that owns exposed memory.

/** Exposes 3 MiB of `pattern`, sends the token, and then blocks its JavaScript until the test kills the process. */
export const exposeAndBlock = async (connection, { allocate, pattern }) => {
  const { data } = allocate(3 << 20)
  data.set(pattern(data.length))
  connection.send(connection.expose(data, 'readwrite').token)
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 600_000)
}
