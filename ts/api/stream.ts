import { Duplex } from 'node:stream'
import { nothing } from '../common/deadline'
import type { Message } from '../common/types'
import type { Connection } from './connection'
import type { ConnectionState } from './connection-state'

const HIGH_WATER_MARK = 1 << 20

/** The connection's messages as bytes. Chunks are cut to what the peer accepts, so boundaries mean nothing. */
export function streamOf(connection: Connection, state: ConnectionState): Duplex {
  const { maxMessageSize } = state.description
  const { send: writable, receive: readable } = connection.capabilities
  const piece = Math.max(1, Math.min(maxMessageSize, HIGH_WATER_MARK))
  const messages: AsyncIterator<Message> = connection[Symbol.asyncIterator]()

  async function write(chunk: Buffer): Promise<void> {
    for (let at = 0; at < chunk.length; at += piece) await connection.send(chunk.subarray(at, at + piece))
  }

  async function read(): Promise<void> {
    let next = await messages.next()
    // Pushing nothing would not ask for more.
    while (!next.done && next.value.data.length === 0) next = await messages.next()
    // Like a socket that is closed under its reader, it does not end: `pipeline` sees a premature close.
    if (next.done && state.isPeerCutShort) return void stream.destroy()
    stream.push(next.done ? null : next.value.data)
  }

  const stream: Duplex = new Duplex({
    ...{ readable, writable },
    highWaterMark: HIGH_WATER_MARK,
    write: (chunk, _encoding, done) => void write(chunk).then(() => done(), done),
    final: (done) => void connection.end().then(() => done(), done),
    read: () => void read().catch((error) => stream.destroy(error)),
    destroy(error, done) {
      void messages.return?.()
      // Node aborts a duplex whose iteration has ended while its other side is open. Nothing has gone wrong then.
      const isAbandoned = error && !(error.name === 'AbortError' && stream.readableEnded)
      if (isAbandoned || stream.writableLength > 0) connection.destroy(error ?? undefined)
      else connection.close().catch(nothing)
      done(error)
    },
  })
  void connection.closed.then(({ error }) => {
    // A reader gets what has arrived first, and then the error.
    if (error && stream.readableFlowing === null && !stream.writableFinished) stream.destroy(error)
  })
  return stream
}
