// The two ends of an endless, checked stream, for children to run.

export async function receiver({ listen, pattern, seeded, tell }, { addresses, options, seed, heals }) {
  const listener = await listen(addresses, options)
  await tell(listener.addresses)
  const [connection, random] = [await listener.accept(), seeded(seed)]
  if (heals) listener.unref()
  else await listener.close({ keepConnections: true })
  let [count, isPrefix] = [0, true]
  connection.on('message', (data, tag) => {
    isPrefix &&= tag === count && data.equals(pattern(random(random(20) ? 2000 : 600_000), count))
    if (++count === 50) tell('flowing')
  })
  const { error } = await connection.closed
  await tell({ code: error?.code, at: Date.now(), count, isPrefix, rails: connection.stats().rails })
}

/** SIGUSR2 makes it finish properly, a while after every rail but one is down, or if it `heals`, after all are back. */
export async function sender({ connect, allocate, pattern, seeded, tell }, { addresses, options, seed, heals }) {
  const [connection, random] = [await connect(addresses, options), seeded(seed)]
  let [isFinishing, last, count, unsettled] = [false, Infinity, 0, 0]
  process.on('SIGUSR2', () => {
    isFinishing = true
  })
  const isDue = (rails) => {
    const down = rails.filter(({ up }) => !up).length
    return heals ? down === 0 && rails.some(({ redials }) => redials > 0) : down === rails.length - 1
  }
  try {
    for (; count < last; count++) {
      const data = pattern(random(random(20) ? 2000 : 600_000), count)
      const region = count % 3 === 0 && allocate(data.length).data
      if (region) region.set(data)
      unsettled++
      const sent = (region ? connection.sendZeroCopy(region, { tag: count }) : connection.send(data, count)).finally(
        () => unsettled--,
      )
      if (count % 8) sent.catch(() => {})
      else await sent
      if (isFinishing && last === Infinity && isDue(connection.stats().rails)) last = count + 200
    }
    await connection.close({ timeoutMs: 60_000 })
  } catch {}
  const { error, messagesAcknowledged } = await connection.closed
  const at = Date.now()
  await new Promise(setImmediate)
  await tell({ code: error?.code, at, count, messagesAcknowledged, unsettled })
}
