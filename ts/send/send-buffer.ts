import type { PoolBuffer } from '../binding'
import { integer } from '../common/checks'
import { typeError } from '../common/errors'
import { rejectedSend } from '../common/promises'
import type { Sender } from './sender'

/** A buffer of the send pool, to fill in place. Any I/O into it must be over before it is sent or released. */
export interface SendBuffer extends Disposable {
  /** Becomes empty once sent or released. */
  readonly data: Buffer
  /** Sends the first `byteLength` bytes as one message. Resolves when the buffer is back in its pool. */
  send(byteLength: number, tag?: number): Promise<void>
  /** Gives it back unsent. Safe to call twice, or after `send`. */
  release(): void
}

/** @internal */
export function lendBuffer(buffer: PoolBuffer, sender: Sender): SendBuffer {
  const memory = buffer.arrayBuffer()
  const { byteLength: size } = memory
  let isLent = true
  const takeBack = () => {
    isLent = false
    return buffer.detach(memory)
  }
  const release = () => {
    if (!isLent) return
    const isBack = takeBack()
    if (isBack) sender.releaseBuffer(buffer)
  }
  const send = (byteLength: number, tag = 0) => {
    try {
      if (!isLent) throw typeError('the buffer has been sent or released already')
      integer('byteLength', byteLength, size)
      integer('tag', tag)
      const isBack = takeBack()
      if (!isBack) throw typeError("the buffer's memory has been transferred away")
      return sender.sendBuffer(buffer, byteLength, tag)
    } catch (error) {
      return rejectedSend(error)
    }
  }
  return { data: Buffer.from(memory), send, release, [Symbol.dispose]: release }
}
