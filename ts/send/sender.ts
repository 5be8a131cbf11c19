// Keeps every way of sending in call order, and holds what waits for room.

import { type Description, Overflow, type PoolBuffer, Taken } from '../binding'
import { sizeOf } from '../common/checks'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { errorAt, errorOf, typeError, WeftError } from '../common/errors'
import { type Deferred, deferred, deferredSend, RESOLVED } from '../common/promises'
import { Queue, type QueueEntry } from '../common/queue'
import { now } from '../common/timers'
import type { Address, Deadline, Message } from '../common/types'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import type { Status } from '../runtime/status'
import { BufferWaiters } from './buffer-waiters'
import { BurstLimit } from './burst-limit'
import { PageWriter } from './page-writer'

const MOST_WAITING = 2 ** 22

/** A call that takes its place in the order of sends. */
interface QueuedCall {
  deferred: Deferred<void>
  /** Returns whether the engine has taken all of it. */
  attempt(): boolean
  /** What it adds to `queuedBytes`. */
  bytes: number
  key?: number
  /** Part of it has left, so it can no longer be withdrawn. */
  hasBegun?: boolean
  /** A flush or an end: no message is lost if it fails. */
  isControl?: boolean
  /** Runs when it leaves the queue, whichever way. */
  done: () => void
}

/** A call that the engine has taken, and that waits for one of the status's counters to reach `count`. */
interface PendingCall {
  call: QueuedCall
  count: number
}

export class Sender {
  readonly pageWriter: PageWriter
  queuedBytes = 0
  /** Set once a send has been turned down for good. Later ones get the same error, so that none overtakes it. */
  sendError: Error | undefined
  /** Set once this end has said that it sends no more. */
  closedWith: Error | undefined
  readonly pendingKeys: number[] = []
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #destroy: (reason: Error) => void
  readonly #keepAlive: KeepAlive
  readonly #queue = new Queue<QueuedCall>()
  readonly #zeroCopySends = new Queue<PendingCall>()
  readonly #flushes = new Queue<PendingCall>()
  readonly #bufferWaiters: BufferWaiters
  readonly #burstLimit: BurstLimit
  #queuedBuffers = 0
  /** How many `sendAfter` calls have yet to send, and whether the end waits for them. */
  #promisedSends = 0
  #isEndDelayed = false

  constructor(driver: Driver, id: number, description: Description, destroy: (reason: Error) => void) {
    this.#driver = driver
    this.#id = id
    this.#address = description.remoteAddress
    this.#destroy = destroy
    this.#keepAlive = new KeepAlive(driver)
    this.#bufferWaiters = new BufferWaiters(driver, id, this.#address)
    this.#burstLimit = new BurstLimit(driver, id)
    this.pageWriter = new PageWriter(driver, id, description)
  }

  #checkOpen(): void {
    const error = this.sendError ?? this.closedWith
    if (error) throw error
  }

  /** Returns how many bytes have been taken in all, or `Taken.NoRoom`. */
  #copy(data: Uint8Array | Uint8Array[], tag: number, overflow: Overflow, taken: number = Taken.NoRoom): number {
    if (!Array.isArray(data) && taken === Taken.NoRoom) return this.#driver.send(this.#id, data, tag, overflow)
    const parts = Array.isArray(data) ? data : [data]
    return this.#driver.update((core) => core.connections.sendParts(this.#id, parts, tag, overflow, taken))
  }

  trySend(data: Uint8Array | Uint8Array[], tag: number): boolean {
    this.#checkOpen()
    if (this.#queue.size > 0) return false
    const isAllowed = this.#burstLimit.countCall()
    if (!isAllowed) return false
    const taken = this.#copy(data, tag, Overflow.StageAll)
    return taken !== Taken.NoRoom
  }

  send(data: Uint8Array | Uint8Array[], tag: number, deadline: Deadline): Promise<void> {
    this.#checkOpen()
    return this.#send(data, tag, deadline)
  }

  /**
   * Sends a message if `work` succeeds, within one deadline for both. `work` is not begun if the message could never be sent. An
   * `end` meanwhile waits for the message.
   */
  async sendAfter(work: () => Promise<void>, { data, tag }: Message, { timeoutMs, signal }: Deadline): Promise<void> {
    this.#checkOpen()
    this.#driver.core.remote.checkSend(this.#id, data.length, tag)
    const due = now() + (timeoutMs ?? Infinity)
    this.#promisedSends++
    try {
      await work()
      if (this.sendError) throw this.sendError
      return this.#send(data, tag, { timeoutMs: Math.max(0, Math.ceil(due - now())), signal })
    } finally {
      this.#promisedSends--
      if (this.#isEndDelayed) this.#queueEnd()
    }
  }

  #send(data: Uint8Array | Uint8Array[], tag: number, deadline: Deadline): Promise<void> {
    deadline.signal?.throwIfAborted()
    const size = sizeOf(data)
    let taken = this.#queue.size === 0 ? this.#copy(data, tag, Overflow.StageUpToLimit) : Taken.NoRoom
    if (taken === size)
      return this.#driver.shouldYield() ? new Promise<void>((resolve) => this.#driver.soon(resolve)) : RESOLVED
    const attempt = () => {
      if (sizeOf(data) !== size) {
        const error = typeError('the data was detached or resized while its send was waiting')
        if (!call.hasBegun) throw error
        this.#destroy(error)
        return false
      }
      const isPacked = taken === Taken.NoRoom ? this.#packNext(data, tag) : false
      // A lent buffer that waits behind this send may be the last of its pool.
      const overflow = this.#queuedBuffers > 0 ? Overflow.StageWithoutBuffer : Overflow.StageUpToLimit
      taken = isPacked ? size : this.#copy(data, tag, overflow, taken)
      call.hasBegun = taken !== Taken.NoRoom
      if (taken === size) call.deferred.resolve()
      return taken === size
    }
    const call: QueuedCall = {
      deferred: deferredSend(),
      attempt,
      bytes: size,
      hasBegun: taken !== Taken.NoRoom,
      done: nothing,
    }
    return this.#enqueue(call, deadline).value.deferred.promise
  }

  /** For the first call in the queue. The page writer is disabled for all others. */
  #packNext(data: Uint8Array | Uint8Array[], tag: number): boolean {
    this.pageWriter.setEnabled(true)
    const isPacked = this.pageWriter.tryWrite(data, tag)
    this.pageWriter.setEnabled(false)
    return isPacked
  }

  sendZeroCopy(parts: Uint8Array[], tag: number, key: number | undefined): Promise<void> {
    const size = sizeOf(parts)
    return this.#sendUncopied(key, nothing, () => {
      if (sizeOf(parts) !== size) throw typeError('the data was detached or resized while its send was waiting')
      const regions = parts.map((part) => regionOf(part)?.memory)
      return this.#driver.update((core) => core.buffers.sendZeroCopy(this.#id, regions, parts, tag))
    })
  }

  sendBuffer(buffer: PoolBuffer, byteLength: number, tag: number): Promise<void> {
    this.#queuedBuffers++
    const done = () => {
      this.#queuedBuffers--
      this.releaseBuffer(buffer)
    }
    const post = () => this.#driver.update((core) => core.buffers.sendBuffer(this.#id, buffer, byteLength, tag))
    const sent = this.#sendUncopied(undefined, done, post)
    this.sendQueued()
    return sent
  }

  /** `post` returns the number of the send, or null if there is no room. */
  #sendUncopied(key: number | undefined, done: () => void, post: () => number | null): Promise<void> {
    const attempt = () => {
      const count = post()
      if (count !== null) this.#zeroCopySends.push({ call, count })
      return count !== null
    }
    const call: QueuedCall = { deferred: deferredSend(), attempt, bytes: 0, key, done }
    const error = this.sendError ?? this.closedWith
    if (!error) return this.#start(call).value.deferred.promise
    done()
    throw error
  }

  /** Resolves when the peer has everything that was sent before this call. */
  flush(deadline: Deadline): Promise<void> {
    deadline.signal?.throwIfAborted()
    let entry: QueueEntry<PendingCall> | undefined
    const attempt = () => {
      entry = this.#flushes.push({ call, count: this.#driver.update((core) => core.connections.flush(this.#id)) })
      return true
    }
    const call: QueuedCall = { deferred: deferred(), attempt, bytes: 0, isControl: true, done: nothing }
    const queued = this.#start(call)
    const expire = (reason: unknown) => {
      this.#leave(queued)
      this.#flushes.remove(entry)
      call.deferred.reject(reason)
      this.#updateKeepAlive()
    }
    if (deadline.timeoutMs === 0 && (!entry || entry.isQueued)) expire(timedOut(this.#address, 'flush', 0))
    return call.deferred.promise.finally(watchDeadline(deadline, this.#address, 'flush', expire))
  }

  /** Sends nothing after what has been asked for so far. */
  end(): void {
    if (this.closedWith) return
    this.closedWith = errorAt(this.#address, 'ERR_CLOSED', 'the connection is closed for sending')
    this.pageWriter.setEnabled(false)
    this.#queueEnd()
  }

  #queueEnd(): void {
    this.#isEndDelayed = this.#promisedSends > 0
    if (this.#isEndDelayed) return
    const attempt = () => {
      this.#driver.update((core) => core.connections.end(this.#id))
      return true
    }
    this.#start({
      deferred: { promise: RESOLVED, resolve: nothing, reject: nothing },
      attempt,
      bytes: 0,
      isControl: true,
      done: nothing,
    })
  }

  #start(call: QueuedCall): QueueEntry<QueuedCall> {
    const isNext = this.#queue.size === 0
    const entry = this.#enqueue(call, {})
    if (isNext) this.sendQueued()
    return entry
  }

  #enqueue(call: QueuedCall, deadline: Deadline): QueueEntry<QueuedCall> {
    if (this.#queue.size >= MOST_WAITING && !call.isControl) {
      this.sendError = errorAt(
        this.#address,
        'ENOMEM',
        `${MOST_WAITING} sends are waiting for room; await some of them`,
      )
      call.done()
      throw this.sendError
    }
    const entry = this.#queue.push(call)
    this.queuedBytes += call.bytes
    this.pageWriter.setEnabled(false)
    this.#keepAlive.set(true)
    const withdraw = (reason: unknown) => {
      if (call.hasBegun) return
      const wasNext = entry === this.#queue.first
      this.#leave(entry)
      call.deferred.reject(reason)
      if (wasNext) this.#driver.update((core) => core.connections.cancelSend(this.#id))
      this.sendQueued()
    }
    if (deadline.timeoutMs === 0) withdraw(timedOut(this.#address, 'send', 0))
    else if (deadline.signal || deadline.timeoutMs) call.done = watchDeadline(deadline, this.#address, 'send', withdraw)
    return entry
  }

  #leave(entry: QueueEntry<QueuedCall>): void {
    if (!entry.isQueued) return
    this.#queue.remove(entry)
    this.queuedBytes -= entry.value.bytes
    entry.value.done()
  }

  /** Gives the engine the waiting calls in order, as far as it has room. */
  sendQueued(): void {
    for (let entry = this.#queue.first; entry; entry = this.#queue.first) {
      const isOver = this.#attempt(entry.value)
      if (!isOver) break
      this.#leave(entry)
    }
    this.#bufferWaiters.serve()
    this.pageWriter.setEnabled(this.#queue.size === 0 && !this.sendError && !this.closedWith)
    if (this.#zeroCopySends.size + this.#flushes.size > 0) this.handleStatus(this.#driver.status(this.#id))
    this.#updateKeepAlive()
  }

  /** Returns whether the call can leave the queue. */
  #attempt(call: QueuedCall): boolean {
    try {
      return call.attempt()
    } catch (error) {
      return this.#handleSendError(call, error)
    }
  }

  /** Returns false if the connection has failed. Then the call waits for the close, which rejects all in order. */
  #handleSendError(call: QueuedCall, error: unknown): boolean {
    const code = error instanceof WeftError ? error.code : undefined
    if (code === 'ERR_CLOSED') {
      this.sendError ??= error as Error
      if (call.key !== undefined) this.pendingKeys.push(call.key)
    } else if (this.#driver.core.connections.failure(this.#id)) {
      return false
    }
    call.deferred.reject(code === 'ERR_CLOSED' ? this.sendError : error)
    return true
  }

  handleStatus({ zeroCopyCompleted, acknowledged }: Status): void {
    while (this.#zeroCopySends.first && this.#zeroCopySends.first.value.count <= zeroCopyCompleted) {
      const { resolve } = (this.#zeroCopySends.shift() as PendingCall).call.deferred
      // tcp can complete a send inside the call, and a loop of such sends would never yield.
      if (this.#driver.shouldYield()) this.#driver.soon(resolve)
      else resolve()
    }
    while (this.#flushes.first && this.#flushes.first.value.count <= acknowledged) {
      const { resolve, reject } = (this.#flushes.shift() as PendingCall).call.deferred
      const sendError = this.checkSendError()
      if (sendError) reject(sendError)
      else resolve()
    }
    this.#updateKeepAlive()
  }

  /** The error, if a message has been turned down for good. */
  checkSendError(): Error | undefined {
    const sendError = this.sendError ? undefined : this.#driver.core.connections.checkLostSend(this.#id)
    if (sendError) this.sendError = errorOf(sendError)
    return this.sendError
  }

  #updateKeepAlive(): void {
    this.#keepAlive.set(this.#queue.size + this.#zeroCopySends.size + this.#flushes.size > 0)
  }

  acquire(deadline: Deadline): Promise<PoolBuffer> {
    this.#checkOpen()
    return this.#bufferWaiters.wait(deadline)
  }

  releaseBuffer(buffer: PoolBuffer): void {
    this.#driver.update(() => buffer.release())
    // The engine cannot see a buffer come back by itself.
    if (this.#queue.size + this.#bufferWaiters.size > 0) this.#driver.soon(() => this.sendQueued())
  }

  /** Whether a message is still to be sent. */
  hasUnsent(): boolean {
    for (let entry = this.#queue.first; entry; entry = entry.next) if (!entry.value.isControl) return true
    return false
  }

  /** The connection has closed, and the provider has let go of every buffer. */
  close(error: Error, isClean: boolean): void {
    this.closedWith = error
    this.#isEndDelayed = false
    const refusedKeys = this.pendingKeys.splice(0)
    const fail = ({ key, deferred, isControl }: QueuedCall) => {
      if (key !== undefined) this.pendingKeys.push(key)
      if (isControl && isClean) deferred.resolve()
      else deferred.reject(error)
    }
    for (const { call } of this.#zeroCopySends.drain()) fail(call)
    for (const key of refusedKeys) this.pendingKeys.push(key)
    for (const { call } of this.#flushes.drain()) fail(call)
    for (let entry = this.#queue.first; entry; entry = this.#queue.first) {
      this.#leave(entry)
      fail(entry.value)
    }
    this.#bufferWaiters.fail(error)
    this.pageWriter.close()
    this.#updateKeepAlive()
  }
}
