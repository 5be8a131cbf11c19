/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />
export { Connection, type ConnectionEvents } from './connection'
export { type ErrorCode, WeftError } from './errors'
export { Listener, type ListenerEvents } from './listener'
export { allocate, ConnectionManager, connect, fabricInfo, listen } from './manager'
export { Mesh, type MeshEvents } from './mesh'
export type { Region } from './region'
export { type Access, describeToken, type Exposure } from './remote'
export type { SendBuffer } from './send-buffer'
export type * from './types'
